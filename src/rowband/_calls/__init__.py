"""What any call checks and prepares: its arguments, its arrays, its conditions and its results."""
