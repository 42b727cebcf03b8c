"""Scorers convert one reply and one label to a score from 0 to 1. They do not depend on tasks or backends."""
