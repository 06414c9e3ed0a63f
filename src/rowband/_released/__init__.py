"""The private modules that pickles of earlier releases name. They are found as `rowband.<name>`."""
