"""The plain data that every other layer shares. It imports nothing else of Seatrial."""
