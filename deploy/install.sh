#!/bin/bash
# Installs, upgrades or removes the proftail service, or packs it for hosts with no network.
set -euo pipefail
umask 022
# CANN's set_env.sh sets the first. pip would take what lies there for installed; the service cannot.
unset PYTHONPATH PYTHONHOME PYTHONDONTWRITEBYTECODE

usage() {
    cat <<'END'
Usage: install.sh install [--config FILE] [--password-file FILE | --no-authentication] [--python PYTHON]
       install.sh rollback
       install.sh remove [--purge]
       install.sh bundle DIR [--arch ARCH] [--python PYTHON]

install  Installs or upgrades, then starts the service. State is kept, and so is the configuration
         unless --config gives another. If the new release does not start, the old one comes back.
         If the configuration names /etc/proftail/web.yml, as fleet.toml does, and that file is missing,
         it is created with the user "prometheus". The password is the first line of --password-file,
         or else random. --no-authentication creates it without a user instead.
rollback Restores the release and configuration from before the last install. If that release cannot
         load the current state, it gets the backup that the install made.
remove   Removes the service. --purge also deletes its state, configuration and user.
         Profiler output is never touched.
bundle   Writes this script and all wheels to DIR, for hosts with no network. ARCH is theirs
         (default aarch64). PYTHON must have their minor version: it decides the dependencies.
END
}

here=$(dirname "$(realpath "$0")")
prefix=/opt/proftail
config=/etc/proftail/proftail.toml
web_config=/etc/proftail/web.yml
generated_password=/etc/proftail/password
state=/var/lib/proftail
unit_dir=/etc/systemd/system
units=(proftail.service proftail-prune.service proftail-prune.timer proftail-window.service)

die() {
    echo "install.sh: $*" >&2
    exit 2
}

need_systemd() {
    ((EUID == 0)) || die "run this as root"
    [[ -d /run/systemd/system ]] || die "this host does not run systemd"
}

python_version() {
    "$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])'
}

new_venv() {
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null ||
        die "$python is not Python 3.15 or later; name one with --python"
    "$python" -m venv "$1" || die "$python cannot make a virtual environment; install python3-venv"
}

pip_in() {
    "$1/bin/pip" --quiet --disable-pip-version-check "${@:2}"
}

# pip builds in place, so it gets a copy: root must leave no files in someone's checkout.
build_wheel() {
    [[ -f $here/../pyproject.toml ]] || die "$here is neither in a checkout nor a bundle"
    mkdir "$scratch/source"
    tar -C "$here/.." -c --exclude='./.*' --exclude=./build --exclude=./tests \
        --exclude='*.egg-info' --exclude=__pycache__ . | tar -C "$scratch/source" -x
    pip_in "$1" wheel --no-deps --wheel-dir "$2" "$scratch/source"
}

bundle() {
    [[ $directory ]] || die "bundle needs a directory to write"
    [[ ! -e $directory ]] || die "$directory exists already"
    local out=$scratch/bundle platforms=(--platform "manylinux2014_$arch")
    # Up to glibc 2.28, which Kylin V10 and every later distribution have.
    for minor in {17..28}; do platforms+=(--platform "manylinux_2_${minor}_$arch"); done
    new_venv "$scratch/venv"
    build_wheel "$scratch/venv" "$out/wheels"
    pip_in "$scratch/venv" download --only-binary :all: "${platforms[@]}" \
        --dest "$out/wheels" "$out"/wheels/proftail-*.whl
    cp -r "$here"/{install.sh,systemd,config} "$out"
    echo "Python $(python_version) on $arch" >"$out/target"
    mkdir -p "$(dirname "$directory")"
    mv "$out" "$directory"
    echo "Copy $directory to a host with $(<"$directory/target"), and run its install.sh install."
}

build_release() {
    new_venv "$release"
    if [[ -d $here/wheels ]]; then
        local found
        found="Python $(python_version) on $(uname -m)"
        [[ $found == "$(<"$here/target")" ]] ||
            die "this bundle is for $(<"$here/target"), but $python is $found"
        pip_in "$release" install --no-compile --no-index --find-links "$here/wheels" \
            "$here"/wheels/proftail-*.whl
    else
        build_wheel "$release" "$scratch/wheels"
        pip_in "$release" install --no-compile "$scratch"/wheels/proftail-*.whl
    fi
    # This also compiles the modules that the service uses, which it has no right to do itself.
    "$release/bin/proftail" serve --help >/dev/null || die "the new release does not run on this host"
    # A release keeps its units and configuration, so that going back restores all three.
    cp -r "$here/systemd" "$release"
    [[ $new_config || ! -e $config ]] || new_config=$config
    install -m 600 "${new_config:-$here/config/proftail.toml}" "$release/proftail.toml"
}

hash_password() {
    "$release/bin/python" -c '
import sys, bcrypt
password = sys.stdin.buffer.readline().rstrip(b"\r\n")
if not 0 < len(password) <= 72:
    sys.exit(1)
print(bcrypt.hashpw(password, bcrypt.gensalt(10)).decode())'
}

# Creates $web_config if the release's configuration names it. A file with settings is never replaced.
create_web_config() {
    local content='# Authentication was refused with --no-authentication.' hash
    if ! grep -Eq "^ *web_config_file *= *[\"']${web_config}[\"']" "$release/proftail.toml"; then
        [[ ! $password_file ]] || die "--password-file needs web_config_file = \"$web_config\" in the configuration"
        return
    fi
    if [[ -e $web_config && ! $password_file$no_authentication ]]; then return; fi
    if grep -Eqs '^ *[^# ]' "$web_config"; then
        echo "$web_config is unchanged. Delete it first to replace its password or other settings."
        return
    fi
    if [[ ! $no_authentication ]]; then
        if [[ ! $password_file ]]; then
            password_file=$generated_password
            "$release/bin/python" -c 'import secrets; print(secrets.token_hex(24))' >"$scratch/password"
            install -D -m 600 "$scratch/password" "$password_file"
            echo "The password of the user prometheus is in $password_file."
        fi
        hash=$(hash_password <"$password_file") || die "the first line of $password_file must have 1 to 72 bytes"
        content=$'basic_auth_users:\n  prometheus: '$hash
    fi
    echo "$content" >"$scratch/web.yml"
    install -D -m 640 -g proftail "$scratch/web.yml" "$web_config"
}

activate() {
    ln -sfn "$1" "$prefix/current"
    cmp -s "$1/proftail.toml" "$config" || install -D -m 644 "$1/proftail.toml" "$config"
    install -m 644 "$1"/systemd/* "$unit_dir"
    systemctl daemon-reload
    systemctl --quiet enable proftail
    systemctl restart proftail
}

# Stops the daemon, so that the copy is consistent, and copies its state into the release directory $1.
back_up_state() {
    systemctl stop proftail
    rm -rf "$1/state"
    [[ ! -d $state ]] || { cp -aT "$state/" "$1/state.new" && mv -T "$1/state.new" "$1/state"; }
}

# Starts the earlier release $1: on the current state if it can load that, or else on its backup.
restore_release() {
    activate "$1" 2>/dev/null && return
    [[ -d $1/state ]] || return
    systemctl stop proftail
    rm -rf "$state.newer"
    cp -aT "$state/" "$state.newer" || return
    find "$state/" -mindepth 1 -delete && cp -aT "$1/state" "$state/" || return
    echo "The state is restored from the backup. The replaced state is in $state.newer."
    activate "$1"
}

roll_back() {
    need_systemd
    local current previous
    current=$(readlink "$prefix/current") && previous=$(readlink "$prefix/previous") ||
        die "there is no previous release in $prefix"
    if [[ -e $config ]]; then
        cp "$config" "$current/proftail.toml"
        cmp -s "$config" "$previous/proftail.toml" || cp -p "$config" "$config.previous"
    fi
    if ! restore_release "$previous"; then
        journalctl --unit proftail --lines 15 --no-pager >&2
        die "the previous release did not start; run install.sh install to return to the newer one"
    fi
    systemctl try-restart proftail-window
    rm -r "$prefix/previous" "$current"
    echo "$("$previous/bin/proftail" --version) is running again, configured by $config."
}

install_service() {
    need_systemd
    [[ ! $new_config || -f $new_config ]] || die "$new_config is not a file"
    [[ ! $password_file || ! $no_authentication ]] || die "give --password-file or --no-authentication, not both"
    local previous
    previous=$(readlink "$prefix/current") || true
    mkdir -p "$prefix"
    release=$(mktemp -d "$prefix/release-XXXXXX")
    chmod 755 "$release"
    unfinished=$release
    build_release
    getent passwd proftail >/dev/null ||
        useradd --system --user-group --no-create-home --home-dir / --shell /sbin/nologin proftail
    create_web_config
    [[ -e /var/lib/npu-prof ]] || install -d -m 1777 /var/lib/npu-prof
    ln -sfn "$prefix/current/bin/proftail" /usr/local/bin/proftail
    if [[ -e $config ]] && ! cmp -s "$config" "$release/proftail.toml"; then
        cp -p "$config" "$config.previous"
    fi
    [[ ! $previous || ! -e $config ]] || cp "$config" "$previous/proftail.toml"
    if [[ $previous ]] && ! back_up_state "$previous"; then
        rm -rf "$previous/state.new"
        systemctl start proftail
        die "cannot copy $state to $previous, so the previous release runs again"
    fi
    unfinished=
    if ! activate "$release"; then
        journalctl --unit proftail --lines 15 --no-pager >&2
        [[ $previous ]] || die "proftail did not start; correct $config and install again"
        restore_release "$previous" || die "neither the new nor the previous release starts"
        unfinished=$release
        die "the new release did not start, so the previous one runs again"
    fi
    systemctl try-restart proftail-window
    [[ ! $previous ]] || ln -sfn "$previous" "$prefix/previous"
    find "$prefix" -maxdepth 1 -name 'release-*' ! -path "$release" ! -path "$previous" -exec rm -r {} +
    echo "$("$release/bin/proftail" --version) is running, configured by $config."
}

remove_service() {
    need_systemd
    for unit in "${units[@]}"; do
        if [[ -e $unit_dir/$unit ]]; then systemctl --quiet disable --now "$unit"; fi
        rm -f "$unit_dir/$unit"
    done
    rm -rf "$prefix" /usr/local/bin/proftail
    if [[ $purge ]]; then
        rm -rf "$state" "$state.newer" /etc/proftail "$unit_dir"/proftail{,-prune,-window}.{service,timer}.d
        if getent passwd proftail >/dev/null; then userdel proftail; fi
        echo "proftail is removed, with its state and configuration."
    else
        echo "proftail is removed. /etc/proftail and /var/lib/proftail stay; --purge deletes them."
    fi
    systemctl daemon-reload
}

action=${1-} python=python3 arch=aarch64 new_config='' directory='' purge='' unfinished=''
password_file='' no_authentication=''
case $action in
install | rollback | remove | bundle) shift ;;
-h | --help) usage && exit ;;
*) usage >&2 && exit 2 ;;
esac
while (($#)); do
    case "$action $1" in
    *\ -h | *\ --help) usage && exit ;;
    "install --config") new_config=${2:?--config needs a file} && shift ;;
    "install --password-file") password_file=${2:?--password-file needs a file} && shift ;;
    "install --no-authentication") no_authentication=yes ;;
    "install --python" | "bundle --python") python=${2:?--python needs a program} && shift ;;
    "bundle --arch") arch=${2:?--arch needs a name} && shift ;;
    "remove --purge") purge=yes ;;
    "bundle "[!-]*) [[ ! $directory ]] && directory=$1 || die "bundle takes one directory" ;;
    *) die "$action does not take $1; see --help" ;;
    esac
    shift
done

scratch=$(mktemp -d)
trap 'rm -rf "$scratch" ${unfinished:+"$unfinished"}' EXIT
case $action in
install) install_service ;;
rollback) roll_back ;;
remove) remove_service ;;
bundle) bundle ;;
esac
