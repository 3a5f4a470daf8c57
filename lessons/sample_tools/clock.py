from datetime import datetime
from zoneinfo import ZoneInfo


def get_time(zone: str = "UTC") -> str:
    """Get the current date and time in an IANA time zone, such as Asia/Tokyo."""
    return datetime.now(ZoneInfo(zone)).strftime("%A %Y-%m-%d %H:%M:%S %Z (UTC%z)")
