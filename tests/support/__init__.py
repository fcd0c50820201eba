"""What the tests share: stand-in engines, the server under test, clients and real services."""
