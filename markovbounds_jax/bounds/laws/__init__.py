"""What the inequalities need of each noise law, computed once at unit scale."""
