"""What a precision means for a layer's three products, and the weights that compute them."""
