"""The band operators, a file for each family. Each has its shape rule, its kernel's record and its
lowering in one place."""
