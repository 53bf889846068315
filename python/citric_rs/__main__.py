from citric_rs.cli import main

main(prog_name="citric")
