// Answers each connection with how many it has had.
package main

import (
	"fmt"
	"net"
	"runtime"
)

func main() {
	listener, err := net.Listen("tcp", ":7000")
	if err != nil {
		panic(err)
	}
	for count := 1; ; count++ {
		connection, err := listener.Accept()
		if err != nil {
			panic(err)
		}
		runtime.GC()
		fmt.Fprintln(connection, count)
		connection.Close()
	}
}
