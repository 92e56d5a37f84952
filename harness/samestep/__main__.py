from samestep.cli import main

main(prog_name="samestep")
