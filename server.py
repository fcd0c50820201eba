"""`python server.py` is `llm-server serve`. `gunicorn -k gevent server:app` needs a redis_url."""

import sys

if __name__ == "__main__":
    from llm_server.cli import main

    main(["serve", *sys.argv[1:]])


def __getattr__(name: str) -> object:
    """Builds `app` when gunicorn asks for it, so that importing this file starts nothing."""
    if name != "app":
        raise AttributeError(name)
    from llm_server.runtime.hosted import hosted_app

    globals()["app"] = app = hosted_app()
    return app
