"""What the scripts share. A script gets all of each part that it imports, so keep each part small."""
