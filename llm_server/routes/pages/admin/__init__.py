"""The admin pages, a module for each subject. Each change is a plain form."""

from llm_server.routes.pages.admin import community_pages
from llm_server.routes.pages.admin.entrance import blueprint, require_admin, sign_in, sign_out
from llm_server.routes.pages.admin.key_pages import edit_key, keys, new_key, revoke_key
from llm_server.routes.pages.admin.live_page import activity, cancel, drain, live
from llm_server.routes.pages.admin.request_pages import one_request, requests
from llm_server.routes.pages.admin.usage_page import usage

__all__ = [
    "activity",
    "blueprint",
    "cancel",
    "community_pages",
    "drain",
    "edit_key",
    "keys",
    "live",
    "new_key",
    "one_request",
    "requests",
    "require_admin",
    "revoke_key",
    "sign_in",
    "sign_out",
    "usage",
]
