"""The state of an episode, as tables of records, and the rules by which tools read and change them."""
