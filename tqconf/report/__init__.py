"""Results, the verdict, and their renderings."""
