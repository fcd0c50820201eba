"""The threads (greenlets, under gevent) that do a process's work behind the handlers."""
