"""Files as array-likes, on the libraries of their fields. It knows no model and no command line.

Inside, the pixels of every picture are NCHW; `Image` gives them their public shape.
"""
