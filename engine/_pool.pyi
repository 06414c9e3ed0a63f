most_threads: int
