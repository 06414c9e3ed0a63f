"""The one graph that every model becomes: typed values of any rank, with symbolic sizes.

`ops` has its operators, and `passes` turns it into parts that can be planned and run.
"""
