"""What more than one format spells as an operator, and the graph as several operations."""
