"""Dense matrix products that do the work of the next layer before they store a tile."""
