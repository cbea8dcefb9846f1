"""Joins the calls of one command on every node into one launch.

The head's call is the coordinator. Each other call dials it, once for each round::

    a roll call, in which it says how many ranks it takes
    each attempt, in which it starts an agent with its own command, and relays its messages
    the end, in which it is told the result

No command, path or variable goes from one node to another.
"""
