"""What an admin can see and do, and the JSON API for it. The admin pages use the same actions."""
