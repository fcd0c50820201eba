"""What every view needs from HTTP: the path, the caller, the body, the socket."""
