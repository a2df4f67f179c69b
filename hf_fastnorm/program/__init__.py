"""What a piece of model code computes, as data: the operations, their definition, and how code is turned into them."""
