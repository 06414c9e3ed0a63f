"""What `import rowband` sets up, before anything else of it is loaded."""
