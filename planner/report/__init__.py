"""A plan as a dict, as text and as a picture. Each is made only when it is asked for."""
