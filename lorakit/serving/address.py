"""Where the server listens."""

import ipaddress
import socket

from lorakit.errors import UserError


def is_loopback(host: str) -> bool:
    """Whether only this computer can reach it."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        cause = str(error.args[-1]).partition(" (")[0].rstrip(".")
        raise UserError(f"Cannot listen on {host}, port {port}: {cause}. Change --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or an answer waits 40 ms to be sent.
    return listener
