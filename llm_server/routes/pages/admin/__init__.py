"""The admin pages, a module for each subject. Each change is a plain form."""

from . import community_pages, history_page, live_page, member_pages, request_pages, usage_page
from .login import blueprint

__all__ = [
    "blueprint",
    "community_pages",
    "history_page",
    "live_page",
    "member_pages",
    "request_pages",
    "usage_page",
]
