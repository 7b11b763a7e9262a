from trtgen.cli import main

main()
