"""What a user would write without this project. We wrote it from the published algorithms."""
