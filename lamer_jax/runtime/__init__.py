"""What training and evaluation share: start-up, and recovery from too little memory or room."""
