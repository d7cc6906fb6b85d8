"""Which modules Dynamo captures, the guards that it lacks, and the way back to a module's own code."""
