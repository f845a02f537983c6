"""A user's own function as a contender: loading it, what it supports, and shrinking failures."""
