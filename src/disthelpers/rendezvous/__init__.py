"""Turns a job into the variables with which its ranks find each other."""
