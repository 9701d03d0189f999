"""The experiments of Goibert, Ricatte and Dohmatob, "Detecting by Dissecting"."""
