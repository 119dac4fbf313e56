"""The client side of systemd's notification protocol, sd_notify(3)."""

import os
import socket
from contextlib import suppress


def send_notification(message: str) -> None:
    """Send `message` to systemd. Does nothing unless the service has `Type=notify`."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        socket_type = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket_type) as notify_socket:
            notify_socket.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


def get_watchdog_timeout() -> float | None:
    """Return systemd's watchdog timeout in seconds, or None if it is not enabled for this process."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    is_for_this_process = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(microseconds) / 1e6 if is_for_this_process and microseconds.isdecimal() else None
