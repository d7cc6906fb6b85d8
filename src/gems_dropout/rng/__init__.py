"""The only code that decides a mask: Philox, the stock stream and the portable stream."""
