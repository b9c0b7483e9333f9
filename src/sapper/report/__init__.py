"""Results in words, in pictures and on disk. Users reach these through the methods of a result."""
