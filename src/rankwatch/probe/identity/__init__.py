"""Works out the rank's place in the job: its launcher, process groups, peers and hardware."""
