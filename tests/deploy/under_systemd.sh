#!/bin/bash
# The life of the service, run by test_systemd.py inside a throw-away systemd, with no network.
# The working directory holds bundle/ and three captures, whose numbers of kernels are the arguments.
set -euo pipefail
trap 'echo "line $LINENO failed: $BASH_COMMAND"; journalctl -u "proftail*" -n 40 --no-pager' ERR
first=$1 second=$2 third=$3

calls() {
    curl -sf --noproxy '*' http://127.0.0.1:10910/metrics |
        awk '/^npu_kernel_calls_total/ { sum += $NF } END { print sum + 0 }'
}
has_calls() { [[ $(calls) == "$1" ]]; }
property() { systemctl show --value --property "$1" proftail; }
restarted() { [[ $(property NRestarts) == "$1" && $(property ActiveState) == active ]]; }
await() {
    local deadline=$((SECONDS + 60))
    while ((SECONDS < deadline)); do "$@" && return; sleep 0.1; done
    echo "waited in vain for $*; calls: $(calls)"
    return 1
}
# As the profiler leaves them.
deliver() {
    cp -r "$1" /var/tmp/incoming
    chmod -R u=rwX,g=rX,o= /var/tmp/incoming
    chown -R trainer:trainer /var/tmp/incoming
    mv /var/tmp/incoming "$2"
}

useradd --user-group --create-home --home-dir /home/trainer trainer
chmod 700 /home/trainer
cat >/run/site.toml <<'END'
dirs = ["/var/lib/npu-prof", "/home/trainer", "/tmp/profiles"]
settle_time = "0.2s"
checkpoint_interval = "1s"
END
mkdir /tmp/profiles

echo "== install"
bundle/install.sh install --config /run/site.toml
systemd-analyze verify --recursive-errors=no /etc/systemd/system/proftail*.{service,timer}
[[ $(systemctl is-enabled proftail) == enabled ]]
[[ $(systemctl is-enabled proftail-prune.timer) == disabled ]]
[[ $(systemctl is-enabled proftail-window) == disabled ]]
[[ $(stat -c %U "/proc/$(property MainPID)") == proftail ]]

echo "== read another user's files"
deliver first /var/lib/npu-prof/first
deliver second /home/trainer/second
await has_calls $((first + second))

echo "== reload"
pid=$(property MainPID)
sed -i '1i max_series = 3' /etc/proftail/proftail.toml
if systemctl reload proftail; then false; fi
sed -i '1s/3/9000/' /etc/proftail/proftail.toml
systemctl reload proftail
reloaded() { [[ $(curl -sf --noproxy '*' http://127.0.0.1:10910/metrics) == *"proftail_series_limit 9000"* ]]; }
await reloaded
[[ $(property MainPID) == "$pid" ]]

echo "== kill -9"
kill -9 "$(property MainPID)"
deliver third /tmp/profiles/third
total=$((first + second + third))
await restarted 1
await has_calls $total

echo "== prune"
mkdir /etc/systemd/system/proftail-prune.service.d
printf '[Service]\nEnvironment="PRUNE_OPTIONS=--older-than 1s --include-good"\nReadWritePaths=/home/trainer /tmp/profiles\n' \
    >/etc/systemd/system/proftail-prune.service.d/override.conf
systemctl daemon-reload
pruned() { systemctl start proftail-prune && [[ ! $(find /var/lib/npu-prof -name 'PROF_*') ]]; }
await pruned

echo "== upgrade: the first capture is gone, so only the state can give the total"
echo '# edited' >>/etc/proftail/proftail.toml
old=$(readlink /opt/proftail/current)
bundle/install.sh install
[[ -s $old/state/checkpoint && $(tail -n 1 /etc/proftail/proftail.toml) == '# edited' ]]
await has_calls $total

echo "== a rollback restores the backup if the state has a newer version"
systemctl stop proftail
/opt/proftail/current/bin/python - <<'END'
import pathlib, struct, zlib
body = b"proftail" + struct.pack("<I", 999)
pathlib.Path("/var/lib/proftail/checkpoint").write_bytes(body + struct.pack("<I", zlib.crc32(body)))
END
bundle/install.sh rollback
[[ $(readlink /opt/proftail/current) == "$old" && -s /var/lib/proftail.newer/checkpoint ]]
await has_calls $total
if bundle/install.sh rollback 2>/run/refusal; then false; fi
grep -q 'no previous release' /run/refusal

echo "== a failed upgrade goes back"
echo 'max_serie = 1' >/run/misspelt.toml
if bundle/install.sh install --config /run/misspelt.toml 2>/run/refusal; then false; fi
grep -q 'unknown key max_serie' /run/refusal
[[ $(tail -n 1 /etc/proftail/proftail.toml) == '# edited' ]]
await has_calls $total

echo "== the watchdog spares a healthy daemon and replaces a frozen one"
mkdir /etc/systemd/system/proftail.service.d
printf '[Service]\nWatchdogSec=4\nWatchdogSignal=SIGKILL\nRestartSec=0\n' \
    >/etc/systemd/system/proftail.service.d/override.conf
systemctl daemon-reload
systemctl restart proftail
sleep 5
restarted 0
kill -STOP "$(property MainPID)"
await restarted 1
await has_calls $total

echo "== windows in another user's job"
cat >/run/job.py <<'END'
import pathlib, time
from proftail.simulator.dynamic_profile import DynamicProfileJob
from proftail.simulator.job import Job
small = Job(kernels=20, start=time.time())
job = DynamicProfileJob(small, pathlib.Path("/var/lib/npu-prof/llama/control"), 0.1)
while not job.truths:
    time.sleep(0.1)
    job.advance_time(time.time())
END
sed 's/^every = .*/every = "2s"/; s/^m.._.... = .*//' bundle/config/windows.toml >/etc/proftail/windows.toml
printf 'min_free = 0\nmax_size = "1MB"\n' >>/etc/proftail/windows.toml
install -d -o trainer -g trainer -m 750 /var/lib/npu-prof/llama
systemctl enable --now proftail-window
# The Python may lie in root's home, so the job keeps the right to read.
timeout 120 setpriv --reuid trainer --regid trainer --clear-groups --inh-caps +dac_read_search \
    --ambient-caps +dac_read_search env /opt/proftail/current/bin/python /run/job.py
succeeded() {
    curl -sf --noproxy '*' http://127.0.0.1:10910/metrics | grep '^npu_windows_total.*"success".* 1' >/dev/null
}
await succeeded

echo "== the fleet configuration requires a password, and the probes do not"
get_http_status() { curl -s --noproxy '*' -o /dev/null -w '%{http_code}' "${@:2}" "http://127.0.0.1:10910$1"; }
[[ ! -e /etc/proftail/web.yml ]]
echo 'correct horse' >/run/proftail.password
bundle/install.sh install --config bundle/config/fleet.toml --password-file /run/proftail.password
[[ $(get_http_status /metrics) == 401 && $(get_http_status /-/ready) == 200 ]]
[[ $(get_http_status /metrics --user 'prometheus:correct horse') == 200 ]]

echo "== remove"
bundle/install.sh remove
[[ ! -e /opt/proftail && ! -L /usr/local/bin/proftail && $(property LoadState) == not-found ]]
[[ $(property MainPID) == 0 && -s /etc/proftail/proftail.toml && $(ls /var/lib/proftail) ]]
bundle/install.sh remove --purge
[[ ! -e /etc/proftail && ! -e /var/lib/proftail && -d /var/lib/npu-prof && ! $(getent passwd proftail) ]]
echo "== done"
