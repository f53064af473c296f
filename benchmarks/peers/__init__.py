"""liveloader beside other libraries, and beside the cost of moving the bytes."""
