import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.AsynchronousServerSocketChannel;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;

/** Answers each connection with how many it has had, through a timer and a child process. */
public class Server {
    public static void main(String[] arguments) throws Exception {
        var timer = Executors.newScheduledThreadPool(2);
        var listener = AsynchronousServerSocketChannel.open().bind(new InetSocketAddress(7000));
        for (int count = 1; ; count++) {
            try (var connection = listener.accept().get()) {
                System.gc();
                var echo = new ProcessBuilder("echo", "" + count);
                var child = timer.schedule(echo::start, 10, TimeUnit.MILLISECONDS).get();
                connection.write(ByteBuffer.wrap(child.getInputStream().readAllBytes())).get();
            }
        }
    }
}
