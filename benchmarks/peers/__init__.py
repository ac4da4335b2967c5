"""How to run each peer as its own users do, and how to score what it makes."""
