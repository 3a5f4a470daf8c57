import platform
import socket

import psutil

from tools import get_workspace


def get_system_info() -> str:
    """Get this computer's operating system, CPU count and memory (RAM)."""
    memory = psutil.virtual_memory()
    free = f"{memory.available / 1e9:.1f} of {memory.total / 1e9:.1f} GB of memory free"
    return f"{platform.platform()}, {psutil.cpu_count()} CPUs, {free}"


def get_disk_usage() -> str:
    """Get the free and total space on the disk that holds the workspace."""
    usage = psutil.disk_usage(str(get_workspace()))
    return f"{usage.free / 1e9:.1f} of {usage.total / 1e9:.1f} GB free"


def list_processes(count: int = 10) -> str:
    """List the running processes that use the most memory."""
    # The command line is omitted, because it can contain a password.
    processes = psutil.process_iter(["pid", "name", "memory_percent"], ad_value=0)
    rows = [process.info for process in processes]
    rows.sort(key=lambda row: row["memory_percent"], reverse=True)
    template = "{pid} {name} {memory_percent:.1f}%"
    return "\n".join(template.format(**row) for row in rows[:count])


def list_network_interfaces() -> str:
    """List this computer's network interfaces and their IP addresses."""
    return "\n".join(
        f"{name}: {address.address}"
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family in (socket.AF_INET, socket.AF_INET6)
    )
