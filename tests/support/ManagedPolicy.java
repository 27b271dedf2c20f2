import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses topic settings, as a managed service does. */
public class ManagedPolicy implements CreateTopicPolicy {
    private static final Set<String> FIXED =
        Set.of("unclean.leader.election.enable", "compression.type");

    public void validate(RequestMetadata request) {
        request.configs().forEach((name, value) -> {
            if (FIXED.contains(name)
                || name.equals("max.message.bytes") && Long.parseLong(value) > 2097164
                || name.equals("max.compaction.lag.ms") && Long.parseLong(value) < 604800000) {
                throw new PolicyViolationException(name + " cannot be " + value);
            }
        });
    }

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
