"""Works out what several rules need to know, such as who waits for whom."""
