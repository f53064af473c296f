"""Which rows serve as an anchor's negatives. Reading them is the maker's job."""
