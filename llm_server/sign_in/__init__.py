"""Signing in with Discord or OpenID Connect, and checking later that a member still belongs."""
