"""Everything that is stored: tables, migrations, keys, usage and the request log."""
