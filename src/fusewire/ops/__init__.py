"""The public operators: their arguments' checks, their references and their autograd, above any back end."""
