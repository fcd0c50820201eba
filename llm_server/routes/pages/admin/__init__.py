"""The admin pages, a module for each subject. Each change is a plain form."""

from . import community_pages, key_pages, live_page, request_pages, usage_page
from .login import blueprint

__all__ = ["blueprint", "community_pages", "key_pages", "live_page", "request_pages", "usage_page"]
