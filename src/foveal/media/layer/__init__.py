"""The words that a PDF holds for a page, as far as the drawn page shows them."""
