"""Who is calling, and what they may use: keys, limits and quotas."""
