"""Imitates the programs that copy and move files. Each generator yields wherever the daemon may run."""

import os
import shutil
from pathlib import Path


def _list_files(source, rng, files_first=False):
    """Return the files below `source` depth first: shuffled, or with `files_first` in the order of rsync."""
    if source.is_file():
        return [source]
    entries = sorted(source.iterdir())
    if files_first:
        entries.sort(key=Path.is_dir)
    else:
        rng.shuffle(entries)
    return [path for entry in entries for path in _list_files(entry, rng, files_first)]


def _iter_copy_paths(source, target, rng, files_first=False):
    for path in _list_files(source, rng, files_first):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        yield path, copy


def _write_in_chunks(path, copy, rng):
    data = path.read_bytes()
    split_offsets = sorted(rng.randint(0, len(data)) for _ in range(1 + len(data) // 5000))
    for start, end in zip([0, *split_offsets], [*split_offsets, len(data)], strict=True):
        with copy.open("ab") as file:
            file.write(data[start:end])
        yield


def simulate_mv(source, target, rng):
    source.rename(target)
    yield


def simulate_cp(source, target, rng):
    for path, copy in _iter_copy_paths(source, target, rng):
        yield from _write_in_chunks(path, copy, rng)


def simulate_cp_a(source, target, rng):
    for path, copy in _iter_copy_paths(source, target, rng):
        yield from _write_in_chunks(path, copy, rng)
        shutil.copystat(path, copy)


def simulate_cp_al(source, target, rng):
    for path, copy in _iter_copy_paths(source, target, rng):
        os.link(path, copy)
        yield


def simulate_tar(source, target, rng):
    for path, copy in _iter_copy_paths(source, target, rng):
        yield from _write_in_chunks(path, copy, rng)
        os.utime(copy, (0, int(path.stat().st_mtime)))


def simulate_rsync(source, target, rng, delay_updates=False):
    delayed = []
    for path, copy in _iter_copy_paths(source, target, rng, files_first=True):
        temporary = copy.with_name(f".{copy.name}.{rng.randrange(10**6):06}")
        yield from _write_in_chunks(path, temporary, rng)
        shutil.copystat(path, temporary)
        if delay_updates:
            (copy.parent / ".~tmp~").mkdir(exist_ok=True)
            delayed.append((temporary.rename(copy.parent / ".~tmp~" / copy.name), copy))
        else:
            temporary.rename(copy)
    for staged, copy in delayed:
        staged.rename(copy)
        yield
    for directory in {staged.parent for staged, _ in delayed}:
        directory.rmdir()


def simulate_rsync_delayed(source, target, rng):
    return simulate_rsync(source, target, rng, delay_updates=True)


COPY_TOOLS = (simulate_cp, simulate_cp_a, simulate_cp_al, simulate_tar, simulate_rsync, simulate_rsync_delayed)


def toggle_group_write(path):
    for entry in (path, *path.rglob("*")):
        entry.chmod(entry.stat().st_mode ^ 0o020)


def rearrange_entries(directory, rng, record_event):
    """Move, copy and delete entries of `directory` at random, as a user might."""
    for number in range(rng.choice([0, 1, 1, 2, 3])):
        path = rng.choice(sorted(directory.iterdir()))
        name = rng.choice([path.name, f"baseline{number}{path.suffix * path.is_file()}"])
        target = directory / (f"kept{number}" * (name == path.name or rng.random() < 0.5)) / name
        target.parent.mkdir(exist_ok=True)
        copy_tool = rng.choice([None, None, None, *COPY_TOOLS])
        record_event(f"{copy_tool.__name__ if copy_tool else 'mv'} {path.name} {target.relative_to(directory)}")
        if copy_tool is None:
            path.rename(target)
        else:
            yield from copy_tool(path, target, rng)
            if rng.random() < 0.3:
                record_event("delete the original")
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if rng.random() < 0.5:
            record_event("chmod")
            toggle_group_write(target)
        yield
